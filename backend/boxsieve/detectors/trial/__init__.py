"""Export tries the finished pipeline on a photo, and stops if the evidence contradicts the layout."""
