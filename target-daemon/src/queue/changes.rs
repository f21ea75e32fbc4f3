//! What a queue does when the target's contents change under it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_fabric::target::Arrival;

use super::Queue;
use crate::catalog::Contents;
use crate::context::Context;

impl Queue {
    /// Goes by the newest contents, or closes if it has no place in them.
    ///
    /// Every command is preceded by this. So a host that has heard of a namespace from one worker
    /// finds it on all.
    #[inline]
    pub(crate) fn catch_up(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<Arrival>) {
        if self.version != cx.catalog.version() {
            self.follow(cx, arrivals);
        }
    }

    #[cold]
    fn follow(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<Arrival>) {
        cx.catch_up();
        self.version = cx.contents.version;
        if let Err(reason) = self.rebind(&cx.contents) {
            self.is_expelled = true;
            if self.is_open() && self.binding.as_ref().is_some_and(|it| it.queue_id == 0) {
                self.log_drop(&reason);
            }
            self.close(cx, arrivals);
        }
    }

    fn rebind(&mut self, contents: &Contents) -> Result<(), &'static str> {
        if !contents.ports.iter().any(|port| Arc::ptr_eq(port, &self.port)) {
            return Err("its listener has been removed");
        }
        let Some(binding) = &mut self.binding else { return Ok(()) };
        let (old, host) = (&binding.subsystem, &binding.controller.host.nqn);
        let new =
            contents.subsystems.get(&old.nqn).filter(|it| Arc::ptr_eq(&it.roster, &old.roster));
        let new = new.ok_or("its subsystem has been removed")?;
        if !new.access.allows(host) {
            return Err("it is no longer allowed to use the subsystem");
        }
        if binding.queue_id == 0 {
            if new.namespaces.len() > binding.most_namespaces {
                return Err("it must reconnect to learn of so many namespaces");
            }
            self.admin.changed_namespaces.extend(old.not_in(new).chain(new.not_in(old)));
        }
        (binding.limits, binding.subsystem) = (new.host_limits.of(host), Rc::new(new.clone()));
        Ok(())
    }
}
