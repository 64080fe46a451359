//! Pipeline-parallel training for candle models.
