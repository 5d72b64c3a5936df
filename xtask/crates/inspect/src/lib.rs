//! Part of dunnage.
