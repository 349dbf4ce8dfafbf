"""One writer for each format. Each takes any `ReportPage`, and escapes every string in it."""
