"""How many planted faults the verdict catches, and how many false alarms it raises."""
