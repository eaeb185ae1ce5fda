"""One small reader for each annotation format. Each fills a `Draft`; checking and splitting come after."""
