//! Who a refusal is logged about, when no request is at hand.

use crate::{ClientAddr, KeyDigest, KeyValue, RequestId, reply::Subject};

/// A caller of the handle.
pub(super) struct Direct<'a> {
    pub(super) digest: KeyDigest,
    /// The key, if it may be logged.
    pub(super) account: Option<&'a KeyValue<'a>>,
}

/// A copy of what is known of a caller, for a refusal that may come later.
#[derive(Debug, Default)]
pub(super) struct Remembered {
    request_id: Option<RequestId>,
    address: Option<ClientAddr>,
    account: Option<String>,
    key: Option<KeyDigest>,
}

impl Subject for Direct<'_> {
    fn request_id(&self) -> Option<RequestId> {
        RequestId::current()
    }

    fn address(&self) -> Option<ClientAddr> {
        None
    }

    fn account(&self) -> Option<String> {
        self.account.map(KeyValue::reveal)
    }

    fn key(&self) -> Option<KeyDigest> {
        Some(self.digest)
    }
}

impl Remembered {
    pub(super) fn of(caller: &impl Subject) -> Self {
        Self {
            request_id: caller.request_id(),
            address: caller.address(),
            account: caller.account(),
            key: caller.key(),
        }
    }
}

impl Subject for Remembered {
    fn request_id(&self) -> Option<RequestId> {
        self.request_id.clone()
    }

    fn address(&self) -> Option<ClientAddr> {
        self.address
    }

    fn account(&self) -> Option<String> {
        self.account.clone()
    }

    fn key(&self) -> Option<KeyDigest> {
        self.key
    }
}
