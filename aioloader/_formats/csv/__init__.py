"""CSV and TSV: text with a row on each line, and a line of column names above the rows."""
