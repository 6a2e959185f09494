"""Starting ranks: cold, or warm from a template process that has made their heavy imports."""
