from on_pallas import interpreted, usual_blocks  # noqa: F401
