"""Agreement among the ranks of a job, over a connection of our own. It knows no loop; the engine drives it."""
