"""Train an unchanged model across devices within a memory budget."""
