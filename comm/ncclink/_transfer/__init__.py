"""The engine below `refs` and `weights`: the ranks agree on what moves, and then move its bytes."""
