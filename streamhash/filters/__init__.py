"""Row filters: SQL predicate text or a pyarrow.compute.Expression, evaluated to bitmaps of matching rows."""
