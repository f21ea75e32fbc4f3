//! What a queue does when the target's contents change under it.

use std::collections::VecDeque;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;

use super::Queue;
use crate::catalog::Contents;
use crate::commands::connect::Binding;
use crate::context::Context;

impl Queue {
    /// Goes by the newest contents, or closes if it has no place in them.
    ///
    /// Every command is preceded by this. So a host that has heard of a namespace from one worker
    /// finds it on all.
    #[inline]
    pub(crate) fn catch_up(
        &mut self,
        cx: &mut Context<impl Io>,
        arrivals: &mut VecDeque<TargetEvent>,
    ) {
        if self.version != cx.catalog.version()
            || self.binding.as_ref().is_some_and(Binding::is_behind)
        {
            self.follow(cx, arrivals);
        }
    }

    #[cold]
    fn follow(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<TargetEvent>) {
        cx.catch_up();
        self.version = cx.contents.version;
        self.reported.clear();
        if let Err(reason) = self.rebind(&cx.contents) {
            self.is_expelled = true;
            if self.is_open() && self.shape.is_some_and(|it| it.queue_id == 0) {
                self.log_drop(&reason);
            }
            self.close(cx, arrivals);
        }
    }

    fn rebind(&mut self, contents: &Contents) -> Result<(), &'static str> {
        if !contents.ports.iter().any(|port| Arc::ptr_eq(port, &self.port)) {
            return Err("its listener has been removed");
        }
        let (roster, (subsystem, controller)) =
            match (&self.binding, &self.application, self.association()) {
                (Some(it), _, Some(names)) => (&it.subsystem.roster, names),
                (_, Some(it), Some(names)) => (&it.roster, names),
                _ => return Ok(()),
            };
        let new = contents.subsystems.get(subsystem).filter(|it| Arc::ptr_eq(&it.roster, roster));
        let (new, host) = (new.ok_or("its subsystem has been removed")?, &controller.host.nqn);
        let keys = new.keys_of(host);
        if !new.access.allows(host) {
            return Err("it is no longer allowed to use the subsystem");
        } else if self.binding.is_some() && keys.is_some() && !self.seat.is_authenticated() {
            return Err("it has been given a key, which it must reconnect to prove");
        } else if self.trial.as_ref().is_some_and(|it| Some(&it.case.keys) != keys)
            || self.application.is_some() && keys.is_none()
        {
            return Err("its key has changed while it was authenticating");
        }
        let Some(binding) = &mut self.binding else { return Ok(()) };
        let (old, was_read_only) = (binding.subsystem.clone(), binding.read_only);
        binding.follow(new);
        if let Binding { queue_id: 0, subsystem: new, .. } = &*binding {
            if new.namespaces.len() > binding.most_namespaces {
                return Err("it must reconnect to learn of so many namespaces");
            }
            let changed = &mut self.admin.changed_namespaces;
            changed.extend(old.not_in(new).chain(new.not_in(&old)));
            if binding.read_only != was_read_only {
                changed.extend(new.namespaces.iter().map(|it| it.export.id));
            }
        }
        Ok(())
    }
}
