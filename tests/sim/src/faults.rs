//! What goes wrong.

use std::time::Duration;

use farblock_fabric::Moment;
use farblock_target::AnaState;

use crate::cluster::{Cluster, LISTENERS, Role, listener};
use crate::scenario::note;

impl Cluster {
    /// From a moment to several keep-alive timeouts.
    fn span(&mut self) -> Duration {
        let most = self.rng.choice([2, 100, 1500, 12_000]).unwrap();
        Duration::from_micros(self.rng.u64(..most * 1000))
    }

    pub fn inject_fault(&mut self) {
        let (span, now) = (self.span(), self.now());
        let (wires, path) = (self.world.borrow().wires(), self.rng.usize(..LISTENERS.len()));
        let wire = self.rng.choice(&wires).map(|it| it.0);
        let on_path = wires.iter().filter(|it| it.1 == listener(path)).map(|it| it.0);
        match (self.rng.u8(..20), wire) {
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
            (4..6, Some(wire)) => {
                note!(self, "{wire:?} stalls for {span:?}");
                self.world.borrow_mut().stall(wire, now + span);
            }
            (6..9, _) => {
                let hosts_notice = self.rng.bool();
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
            _ => self.afflict_drive(span),
        }
    }

    fn afflict_drive(&mut self, span: Duration) {
        let index = self.rng.usize(..self.world.borrow().drives.len());
        let (failing, slow) = match self.rng.u8(..10) {
            0..3 => (self.rng.choice([16, 64, 255]).unwrap(), (0, span)),
            3..8 => (0, (self.rng.choice([32, 128]).unwrap(), span)),
            8 => (0, (32, Duration::from_secs(60))),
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
        self.restart.0 = Moment::default();
    }
}
