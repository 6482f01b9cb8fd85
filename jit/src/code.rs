//! Machine code in memory: the code space, linking for an instance, the shared stubs, and listings.

mod dual_mapping;
mod linking;
mod listing;
mod near_data;
mod space;
mod stubs;

pub use dual_mapping::OwnerProcess;
pub use linking::InstanceCode;
pub use listing::Listing;
pub use near_data::NearBox;
pub use space::{CodeSpace, InstalledCode};
