//! Which of several gateways serves which volumes, and how one takes over from another.
//!
//! The gateways share a [`Board`]: a [`Map`], which any of them may replace by compare-and-swap, and
//! a [`Beat`] of each. Ceph keeps it, and so does all the agreeing. Nothing here does any I/O.
//!
//! A gateway writes its beat, and then reads the board. If the map still has it, its lease lasts
//! from the moment of that write. Another gateway *expels* it once it has seen the beat stand still
//! for longer than the lease, by a swap that also compares the beat. So an expelled gateway's lease
//! has ended, and it cannot get another without reading that it was expelled.
//!
//! The map then gives its groups new owners. Each owner has Ceph blocklist the old holder's client
//! before it *claims* the group. A holder that is still up *releases* its group instead.
//!
//! | File | Has |
//! |---|---|
//! | `map` | The board, and the changes that a group's owner and holder make to it |
//! | `member` | One gateway's reading of the board: its lease, and who has fallen silent |
//! | `placement` | The paths and the owner of each group |

mod map;
mod member;
mod placement;

pub use self::map::{
    Beat, Board, Change, Duty, Gateway, GatewayState, Group, GroupId, Holder, Incarnation,
    Listener, MAX_GATEWAYS, MAX_GROUPS, Map, Slot, controller_ids, slot_of,
};
pub use self::member::{Decision, Member, Proposal, Round};
