//! Ceph, through librados and librbd.
//!
//! | File | Has |
//! |---|---|
//! | `library` | The C functions, which are loaded at run time |
//! | `client` | A connection to one pool, and Ceph's blocklist |
//! | `omap` | Reading and changing the keys of one object, atomically |
//! | `image` | Managing images, with calls that block |
//! | `channel` | The [`Backend`](crate::Backend) of an image, and the [`Lease`] that it answers under |

mod channel;
mod client;
mod image;
mod library;
mod omap;

pub use self::channel::{Lease, RbdBackend};
pub use self::client::{Client, Login, REQUIRED_SETTINGS};
pub use self::image::{Image, ImageName, Locker};
pub use self::omap::{Omap, Transaction};
