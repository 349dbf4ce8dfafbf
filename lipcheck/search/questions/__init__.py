"""For each question: when it is decided, where a cell is split, and which free numbers the cell gets."""
