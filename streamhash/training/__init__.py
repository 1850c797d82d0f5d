"""Fitting of ITQ, KSpH and MESH models, in bounded memory."""
