"""A run on a mesh: what `meshwright.start` returns where there are several devices."""
