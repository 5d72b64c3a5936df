//! The release matrix: what recorded runs and gates say of each surface. What was not measured is
//! never green.

mod block;
mod gates;
mod markdown;
mod records;
mod row;
mod table;

pub use block::{Block, Freshness};
pub use gates::GateSummary;
pub use records::Records;
pub use row::Row;
pub use table::Matrix;
