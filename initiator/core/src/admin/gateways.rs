//! Following the paths that a subsystem's gateways name, so that one address is enough.

use std::rc::Rc;

use farblock_fabric::io::Io;

use super::Admin;
use super::controller::Controller;
use super::error::Result;
use crate::discovery::read_paths;
use crate::types::{Address, DiscoveryEntry};

/// A path keeps its place in the table once it is withdrawn, so a target must not add them for ever.
const MAX_KNOWN_PATHS: usize = 1024;

/// The paths that are wanted, by whoever asked for them.
#[derive(Default)]
pub(super) struct WantedPaths {
    pub given: Vec<Address>,
    /// What the gateways list, and the generation of that list.
    listed: (u64, Vec<DiscoveryEntry>),
}

impl WantedPaths {
    pub fn new(given: Vec<Address>) -> Self {
        Self { given, ..Self::default() }
    }
}

impl<I: Io + 'static> Admin<I> {
    /// Takes up a gateway's list of paths, unless it is older than another gateway's.
    pub(super) async fn learn_paths(
        self: &Rc<Self>,
        path: usize,
        controller: &Controller<I>,
    ) -> Result<()> {
        if controller.id_ctrl.is_gateway != 1 || !self.session.params.options.follow_referrals {
            return Ok(());
        }
        let address = self.table.borrow().paths[path].address.clone();
        self.table.borrow_mut().paths[path].endpoint = Some(controller.endpoint);
        let listed = read_paths(controller, &address).await?;
        if listed.0 >= self.wanted.borrow().listed.0 {
            self.wanted.borrow_mut().listed = listed;
            self.follow_wanted_paths();
        }
        Ok(())
    }

    /// The given paths, and then those listed ones that use a given transport. The address that a
    /// given name has led to does not become a second path.
    pub(super) fn wanted_paths(&self) -> Vec<Address> {
        let (WantedPaths { given, listed }, table) = (&*self.wanted.borrow(), self.table.borrow());
        let own = table.paths.iter().filter(|it| given.contains(&it.address));
        let aliases = own.filter_map(|it| it.endpoint).map(Address::from);
        let aliases =
            Vec::from_iter(aliases.chain(given.iter().cloned()).map(|it| it.with_source(None)));

        let uses_tls = self.session.params.options.requires_tls();
        let is_usable = |it: &&DiscoveryEntry| {
            given.iter().any(|own| own.transport() == it.address.transport())
                && !aliases.contains(&it.address.clone().with_source(None))
                && (it.requires_tls == uses_tls
                    || listed.1.iter().all(|it| it.requires_tls != uses_tls))
        };
        let is_known = |address: &&Address| table.paths.iter().any(|it| it.address == **address);
        let has_room =
            |address: &&Address| table.paths.len() < MAX_KNOWN_PATHS || is_known(address);
        given
            .iter()
            .chain(listed.1.iter().filter(is_usable).map(|it| &it.address).filter(has_room))
            .cloned()
            .collect()
    }
}
