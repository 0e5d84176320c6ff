"""Opening, closing, splitting, shrinking, growing, suspending and registering."""
