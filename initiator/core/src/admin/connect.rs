//! Getting an admin queue past Connect and authentication, in plain text or with TLS.
//!
//! A host cannot ask which key a target has, or how it derives one. So it tries each in turn, with a
//! connection for each try.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use farblock_fabric::host::QueueSpec;
use farblock_fabric::io::Io;
use farblock_fabric::{ConnectionError, Endpoint, Transport, tls};
use farblock_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connected};
use farblock_nvme::tls::Form;
use farblock_nvme::{CntlId, Completion, Qid, Status};
use zerocopy::IntoBytes;

use super::error::{ControllerError, Result};
use super::queue::AdminQueue;
use super::runtime::{AdminRuntime, until};
use crate::auth::{self, AuthError, Credentials};
use crate::types::thread::spawn;
use crate::types::{CONNECT_TIMEOUT, ConnectParams, TlsKey};

/// A queue that may send admin commands, and the result of its Connect.
type Admitted<I> = Result<(AdminQueue<I>, Connected)>;

pub(super) struct Dialer<'a, I> {
    pub runtime: &'a Rc<AdminRuntime<I>>,
    pub endpoint: Endpoint,
    pub spec: QueueSpec,
    pub params: &'a ConnectParams,
}

impl<I: Io> Dialer<'_, I> {
    pub async fn connect(&self) -> Admitted<I> {
        let options = &self.params.options;
        let encrypted = match (self.endpoint.transport, options.keys().tls) {
            (Transport::Rdma, _) if options.requires_tls() => Err(AuthError::RdmaIsPlain.into()),
            (Transport::Tcp, Some(key)) => self.with_tls_key(key).await,
            (Transport::Tcp, None) if options.keys().concatenates || self.has_concatenated() => {
                self.with_either_dhchap_key(Credentials::default(), true).await
            }
            _ => return self.with_either_dhchap_key(Credentials::default(), false).await,
        };
        match encrypted {
            Err(ControllerError::Authentication(
                AuthError::NoTls | AuthError::HungUpInTls | AuthError::Concatenation,
            )) if options.allow_plain_text => {
                self.with_either_dhchap_key(Credentials::default(), false).await
            }
            outcome => outcome,
        }
    }

    /// A path that has had TLS never goes back to plain text by itself.
    fn has_concatenated(&self) -> bool {
        self.params.concatenated_at.lock().unwrap().contains(&self.endpoint)
    }

    async fn with_tls_key(&self, key: TlsKey) -> Admitted<I> {
        let source = key.source.clone();
        let keys = self.unblock(move || tls::available().map(|()| source.read())).await?;
        let (names, first) = (self.params.names(), key.form.load(Relaxed));
        let mut refusal = None;
        for form in (first..Form::ALL.len()).chain(0..first) {
            for tls_key in keys.iter() {
                let Some(psk) = tls_key.psk(&names, Form::ALL[form]) else { continue };
                let (psk, tls_key) = (Some(psk), Some(tls_key.clone()));
                let credentials = Credentials { psk, tls_key, ..Credentials::default() };
                let error = match self.with_either_dhchap_key(credentials, false).await {
                    Err(ControllerError::Connection(error)) => match &*error {
                        ConnectionError::Tls(error) => AuthError::from(error.clone()),
                        _ => return Err(ControllerError::Connection(error)),
                    },
                    outcome => return outcome.inspect(|_| key.form.store(form, Relaxed)),
                };
                match error {
                    AuthError::NoTls => return Err(error.into()),
                    // The target knows this identity, so its refusal of the others says less.
                    AuthError::WrongTlsKey => refusal = Some(error),
                    _ => _ = refusal.get_or_insert(error),
                }
            }
        }
        Err(refusal.expect("version 1 has room for any names").into())
    }

    /// During a rotation, a target may have only the old key.
    async fn with_either_dhchap_key(
        &self,
        credentials: Credentials,
        concatenates: bool,
    ) -> Admitted<I> {
        match self.with(credentials.clone(), concatenates).await {
            Err(ControllerError::Authentication(error))
                if error.is_dhchap_mismatch() && credentials.dhchap.switch() =>
            {
                self.with(credentials, concatenates).await
            }
            outcome => outcome,
        }
    }

    async fn with(&self, mut credentials: Credentials, concatenates: bool) -> Admitted<I> {
        let (mut queue, mut connected) = self.open(&credentials).await?;
        let is_plain_tcp = credentials.psk.is_none() && self.endpoint.transport == Transport::Tcp;
        if is_plain_tcp && (concatenates || connected.secure()) {
            if !connected.authenticate() && !connected.secure() {
                return Err(AuthError::Concatenation.into());
            }
            self.unblock(tls::available).await?;
            credentials.psk = Some(queue.concatenate().await?);
            drop(queue);
            (queue, connected) = self.open(&credentials).await.map_err(|error| match &error {
                ControllerError::Connection(cause)
                    if matches!(**cause, ConnectionError::Tls(_)) =>
                {
                    AuthError::GeneratedKey.into()
                }
                _ => error,
            })?;
            self.params.concatenated_at.lock().unwrap().insert(self.endpoint);
        }
        if auth::is_required(self.params, (Qid::ADMIN, &credentials), connected)? {
            queue.authenticate(None).await?;
        }
        Ok((queue, connected))
    }

    /// Opens a connection, and sends Connect.
    async fn open(&self, credentials: &Credentials) -> Admitted<I> {
        let Self { runtime, endpoint, spec, params } = *self;
        let queue = AdminQueue::open(runtime, endpoint, spec, params, credentials.clone())?;
        let (sqe, mut data) = params.connect(&spec, CntlId(ANY_CONTROLLER));
        let connect = queue.execute_once(sqe, data.as_mut_bytes());
        let connected = connect_result(runtime.timeout(CONNECT_TIMEOUT, connect).await?)?;
        Ok((queue, connected))
    }

    /// Runs `work` on another thread, so that a slow file delays no keep-alive.
    async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((done, outcome), waker) = (mpsc::channel(), self.runtime.waker());
        let system =
            |error: &dyn ToString| ControllerError::from(AuthError::System(error.to_string()));
        let report = move || {
            _ = done.send(work());
            waker.wake();
        };
        spawn("farblock-auth", report).map_err(|error| system(&error))?;
        let finished = async { until(|| outcome.try_recv().ok()).await.map_err(|it| system(&it)) };
        self.runtime.timeout(CONNECT_TIMEOUT, finished).await
    }
}

fn connect_result(cqe: Completion) -> Result<Connected> {
    let (status, result) = (cqe.status(), cqe.result.get() as u32);
    let refused = |advice| {
        Err(ControllerError::Other(format!("the target refused the connection: {status}{advice}")))
    };
    match status.kind() {
        Status::SUCCESS => Ok(Connected::from_value(result)),
        Status::CONNECT_INVALID_HOST => Err(ControllerError::HostNotAllowed),
        Status::CONNECT_INVALID_PARAMETERS if result == BadParameter::SUBSYSTEM.value() => {
            Err(ControllerError::UnknownSubsystem)
        }
        Status::AUTHENTICATION_REQUIRED => Err(AuthError::KeyRequired.into()),
        Status::CONNECT_BUSY => {
            refused(". It may be at a limit, or have locked this host out. See its log")
        }
        _ => refused(""),
    }
}
