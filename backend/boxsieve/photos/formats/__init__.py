"""What Pillow alone reads wrongly or not at all. Each further library is imported when a file needs it."""
