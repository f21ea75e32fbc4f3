//! A namespace's ID is given to another while writes to the first are on their way.

use std::time::Duration;

use farblock::Uuid;
use farblock_target_core::export::NamespaceExport;

use crate::cluster::{BLOCKS, Cluster, NAMESPACES};
use crate::scenario::note;
use crate::world::Drive;
use crate::{namespace, subsystem};

const ID: u32 = NAMESPACES as u32 + 1;

/// Longer than any stall, and than the reconnection that can follow one.
const PATIENCE: Duration = Duration::from_secs(20);

impl Cluster {
    /// Needs a calm cluster. No write that was meant for the first namespace may land in the second.
    pub fn reuse_an_id(&mut self) {
        let [(old, _), (new, new_drive)] = [1000, 1001].map(|uuid| self.new_namespace(uuid));
        self.serve_beside_the_others(Some(old));
        let knows_it =
            |it: &Self| it.hosts.iter().all(|host| host.namespaces().iter().any(|it| it.id == ID));
        assert!(self.run_until(PATIENCE, knows_it), "a host has not found a new namespace");
        for change in [None, Some(None), Some(Some(new)), None, None] {
            let wires = self.world.borrow().wires();
            for (wire, _) in self.rng.choose_multiple(wires, 2) {
                let until = self.now() + Duration::from_millis(self.rng.u64(..1500));
                note!(self, "{wire:?} stalls until {until:?}");
                self.world.borrow_mut().stall(wire, until);
            }
            self.applications.iter_mut().for_each(|it| it.write_unjudged(ID));
            let span = Duration::from_micros(self.rng.choice([0, 50, 2000, 400_000]).unwrap());
            self.run_until(span, |_| false);
            if let Some(occupant) = change {
                self.serve_beside_the_others(occupant);
            }
        }
        self.run_until(PATIENCE, |_| false);
        let is_untouched = self.world.borrow().drives[new_drive].versions().all(|it| it == 0);
        assert!(is_untouched, "a write has reached the next namespace with its ID");
    }

    /// A namespace with that ID, and the index of its drive.
    fn new_namespace(&mut self, uuid: u128) -> (NamespaceExport, usize) {
        let drives = &mut self.world.borrow_mut().drives;
        let (index, mut export) = (drives.len(), namespace(ID, drives.len(), BLOCKS));
        drives.push(Drive::new(BLOCKS));
        export.uuid = Uuid::from_u128(uuid);
        export.nguid = export.uuid.into_bytes();
        (export, index)
    }

    fn serve_beside_the_others(&mut self, export: Option<NamespaceExport>) {
        note!(self, "ID {ID} stands for {:?}", export.as_ref().map(|it| it.uuid));
        let all = self.namespaces().into_iter().chain(export).collect();
        self.target.as_ref().expect("it is calm").reconfigure(vec![subsystem(all)]);
    }
}
