//! How far a queue has got with connecting, and whether a new configuration lets it stay.

use std::sync::Arc;

use farblock_nvme::Nqn;

use crate::commands::admin_state::AdminState;
use crate::commands::fabrics::auth::AuthSession;
use crate::commands::fabrics::connect::PendingConnect;
use crate::commands::queue_context::{QueueContext, QueueParams};
use crate::listen::limits::ConnectionPermit;
use crate::subsystem::config::ConfigSnapshot;
use crate::subsystem::controller::Controller;

#[derive(Default)]
pub(super) enum QueueState {
    /// The queue takes only Connect.
    #[default]
    New,
    /// Connect has completed with ATR set. The queue takes only the authentication commands.
    Authenticating(Box<PendingConnect>),
    /// Connect has completed with ATR set, but the queue will never be let in.
    Refused(QueueParams),
    Admin(QueueContext, Box<AdminState>),
    Io(QueueContext),
}

impl QueueState {
    /// `None` until the queue has been let in.
    #[inline]
    pub(super) fn context(&self) -> Option<&QueueContext> {
        match self {
            Self::Admin(context, _) | Self::Io(context) => Some(context),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn context_mut(&mut self) -> Option<&mut QueueContext> {
        match self {
            Self::Admin(context, _) | Self::Io(context) => Some(context),
            _ => None,
        }
    }

    /// `None` until Connect has succeeded.
    #[inline]
    pub(super) fn params(&self) -> Option<QueueParams> {
        match self {
            Self::New => None,
            Self::Authenticating(pending) => Some(pending.params),
            Self::Refused(params) => Some(*params),
            Self::Admin(context, _) | Self::Io(context) => Some(context.params),
        }
    }

    pub(super) fn pending(&self) -> Option<&PendingConnect> {
        if let Self::Authenticating(pending) = self { Some(pending) } else { None }
    }

    /// Takes the Connect that waits for authentication, and leaves the queue refused.
    pub(super) fn take_pending(&mut self) -> Option<Box<PendingConnect>> {
        let refused = Self::Refused(self.pending()?.params);
        match std::mem::replace(self, refused) {
            Self::Authenticating(pending) => Some(pending),
            _ => None,
        }
    }

    /// The subsystem and the controller that the queue belongs to, or has asked for.
    pub(super) fn association(&self) -> Option<(&Nqn, &Controller)> {
        let asked = self.pending().map(|it| (&it.subsystem, &*it.controller));
        self.context().map(|it| (&it.subsystem.nqn, &*it.controller)).or(asked)
    }

    /// Takes up a new configuration. The error says why the queue must close instead.
    pub(super) fn reconfigure(
        &mut self,
        config: &ConfigSnapshot,
        permit: &ConnectionPermit,
        auth: Option<&AuthSession>,
    ) -> Result<(), &'static str> {
        if let Some(context) = self.context_mut() {
            context.follow_ana(config);
            if context.is_current(config) {
                return Ok(());
            }
        }
        let (subsystem, controllers, controller) = match &*self {
            Self::New | Self::Refused(_) => return Ok(()),
            Self::Authenticating(it) => (&it.subsystem, &it.controllers, &it.controller),
            Self::Admin(it, _) | Self::Io(it) => {
                (&it.subsystem.nqn, &it.subsystem.controllers, &it.controller)
            }
        };
        let new =
            config.subsystems.get(subsystem).filter(|it| Arc::ptr_eq(&it.controllers, controllers));
        let (new, host) = (new.ok_or("its subsystem has been removed")?, &controller.host.nqn);
        let keys = new.keys_of(host);
        if !new.access.allows(host) {
            return Err("it is no longer allowed to use the subsystem");
        } else if self.context().is_some() && keys.is_some() && !permit.is_authenticated() {
            return Err("it has been given a key, which it must reconnect to prove");
        } else if auth.is_some_and(|it| Some(&it.params.keys) != keys)
            || self.pending().is_some() && keys.is_none()
        {
            return Err("its key has changed while it was authenticating");
        }
        match self {
            Self::Io(context) => context.follow(new),
            Self::Admin(context, admin) => {
                let (old, was_read_only) = (context.subsystem.clone(), context.read_only);
                context.follow(new);
                let (new, changed) = (&context.subsystem, &mut admin.changed_namespaces);
                if new.namespaces.len() > context.max_namespaces {
                    return Err("it must reconnect to learn of so many namespaces");
                }
                changed.extend(old.not_in(new).chain(new.not_in(&old)));
                if context.read_only != was_read_only {
                    changed.extend(new.namespaces.iter().map(|it| it.nsid()));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
