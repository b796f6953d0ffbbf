"""Starting ranks and workers, and writing what they report. Nothing here measures."""
