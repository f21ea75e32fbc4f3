//! A namespace ID that has stood for other data.
