"""Code that the recipes share. Like the recipes, it uses only elaunch's public API."""
