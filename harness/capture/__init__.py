"""Recording what each module saw and returned, and finding where two such records part."""
