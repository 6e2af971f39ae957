//! Memory that operations move data from and to.

mod buffer;
mod raw;
mod region;

pub use buffer::Buffer;
pub use raw::DeviceMemory;
pub(crate) use raw::Domains;
pub(crate) use region::{Exposed, Regions};
pub use region::{Region, RegionKey};
