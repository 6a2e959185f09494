"""All of the code that imports Ray. Every use of Ray's private APIs is in `private_apis`."""
