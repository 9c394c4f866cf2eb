"""What a framework's own linear layers do around their product, for the code that replaces that product."""
