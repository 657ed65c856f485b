"""What the formats that pyarrow decodes have in common: Parquet, Arrow and CSV."""
