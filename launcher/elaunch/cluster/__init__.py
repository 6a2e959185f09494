"""All of the code that imports Ray."""
