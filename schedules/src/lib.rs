//! Pipeline schedules as data: generate, verify, simulate, search and draw.
