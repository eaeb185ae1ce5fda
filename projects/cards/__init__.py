"""Cards: a detector finds them, a spatial transformer straightens them, and a CTC network reads their numbers."""
