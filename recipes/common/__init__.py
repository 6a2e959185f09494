"""What the recipes share. Like them, it uses only the public API."""
