"""Reading tables: show, compare and report. Nothing here imports torch."""
