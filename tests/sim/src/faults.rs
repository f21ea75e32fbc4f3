//! What goes wrong.

use std::num::NonZeroU64;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_target_core::AnaState;
use farblock_target_core::export::NamespaceExport;

use crate::cluster::{Cluster, LISTENERS, Role, listener};
use crate::scenario::note;

impl Cluster {
    /// From a moment to several keep-alive timeouts.
    pub fn span(&mut self) -> Duration {
        let most = self.rng.choice([2, 100, 800, 1500, 12_000]).unwrap();
        Duration::from_micros(self.rng.u64(..most * 1000))
    }

    pub fn inject_fault(&mut self) {
        let (span, now) = (self.span(), self.now());
        let (wires, path) = (self.world.borrow().wires(), self.rng.usize(..LISTENERS.len()));
        let wire = self.rng.choice(&wires).map(|it| it.0);
        let on_path = wires.iter().filter(|it| it.1 == listener(path)).map(|it| it.0);
        match (self.rng.u8(..22), wire) {
            (0..4, Some(wire)) => {
                let (side, is_silent) = (self.rng.usize(..2), self.rng.bool());
                note!(
                    self,
                    "side {side} loses {wire:?}; the other hears nothing: {is_silent}, {span:?}"
                );
                self.world.borrow_mut().reset(wire, side);
                if is_silent {
                    self.world.borrow_mut().stall(wire, now + span);
                }
            }
            (4, Some(wire)) => {
                note!(self, "{wire:?} stalls for {span:?}");
                self.world.borrow_mut().stall(wire, now + span);
            }
            (5..9, _) => {
                let hosts_notice = self.rng.bool();
                if self.rng.bool() {
                    note!(self, "no host can fence for a little longer than the next stall");
                    let controls =
                        self.threads.values_mut().filter(|it| matches!(it.0, Role::Control(_)));
                    controls.for_each(|control| control.1 = now + span + Duration::from_millis(5));
                }
                note!(self, "path {path} stalls for {span:?}; hosts notice: {hosts_notice}");
                for wire in on_path {
                    self.world.borrow_mut().stall(wire, now + span);
                    if hosts_notice {
                        self.world.borrow_mut().reset(wire, 0);
                    }
                }
            }
            (9..11, _) => {
                let (thread, (role, until)) = self.rng.choice(&mut self.threads).unwrap();
                *until = now + span;
                note!(self, "{thread:?}, {role:?}, is paused for {span:?}");
            }
            (11, _) => {
                note!(self, "the target is paused for {span:?}");
                let workers =
                    self.threads.values_mut().filter(|it| matches!(it.0, Role::Worker(_)));
                workers.for_each(|worker| worker.1 = now + span);
            }
            (12..15, _) if self.target.is_some() => {
                let power_too = self.rng.u8(..3) > 0;
                note!(self, "the target crashes for {span:?}; its power too: {power_too}");
                self.crash(power_too, span);
                if power_too {
                    wires.iter().for_each(|it| self.world.borrow_mut().stall(it.0, now + span));
                }
            }
            (15..17, _) => {
                let states = [
                    AnaState::Inaccessible,
                    AnaState::Inaccessible,
                    AnaState::NonOptimized,
                    AnaState::Optimized,
                ];
                let state = self.rng.choice(states).unwrap();
                self.set_ana_state(path, state);
            }
            (20.., _) => {
                let mut cap = || NonZeroU64::new(self.rng.choice([0, 0, 300, 5000]).unwrap());
                let (caps, spares) = ([cap(), cap()], self.rng.u32(..3));
                self.reconfigure(caps, spares);
            }
            _ => self.afflict_drive(span),
        }
    }

    fn afflict_drive(&mut self, span: Duration) {
        let index = self.rng.usize(..self.world.borrow().drives.len());
        let (failing, slow) = match self.rng.u8(..10) {
            0..3 => (self.rng.choice([16, 64, 255]).unwrap(), (0, span)),
            3..8 => (0, (self.rng.choice([32, 128]).unwrap(), span)),
            8 => (0, (64, Duration::from_secs(60))),
            _ => (0, (0, span)),
        };
        note!(
            self,
            "of 256 operations on drive {index}, {failing} fail, and some are slow: {slow:?}"
        );
        self.judge.has_faulty_drive |= failing > 0;
        let drive = &mut self.world.borrow_mut().drives[index];
        (drive.failing, drive.slow) = (failing, slow);
    }

    /// Caps the IOPS of each namespace and of each host, and serves some namespaces that no host uses.
    fn reconfigure(&mut self, caps: [Option<NonZeroU64>; 2], spares: u32) {
        note!(self, "the caps become {caps:?}, with {spares} more namespaces");
        let mut export = crate::subsystem(self.namespaces());
        let model = export.namespaces[0].clone();
        for id in (100..).take(spares as usize) {
            let mut spare = NamespaceExport::new(
                id,
                farblock::Uuid::from_u128(id.into()),
                None,
                model.geometry,
            );
            spare.ana_group = 2;
            export.namespaces.push(spare);
        }
        export.namespaces.iter_mut().for_each(|it| it.limits.iops = caps[0]);
        export.host_limits.each.iops = caps[1];
        self.target.iter().for_each(|target| target.reconfigure(vec![export.clone()]));
    }

    fn set_ana_state(&mut self, path: usize, state: AnaState) {
        let Some(target) = &self.target else { return };
        note!(self, "path {path} becomes {state}");
        let is_over = target.set_ana_state(listener(path), 1, state);
        if state == AnaState::Inaccessible {
            self.draining.insert(path, is_over);
        } else {
            self.draining.remove(&path);
            self.judge.closed[path] = false;
        }
    }

    /// Mends what stays broken until it is mended. Stalls and pauses end by themselves.
    pub fn calm_down(&mut self) {
        for drive in &mut self.world.borrow_mut().drives {
            (drive.failing, drive.slow) = (0, (0, Duration::ZERO));
        }
        (0..LISTENERS.len()).for_each(|path| self.set_ana_state(path, AnaState::Optimized));
        self.reconfigure([None; 2], 0);
        self.restart.0 = Timestamp::default();
    }
}
