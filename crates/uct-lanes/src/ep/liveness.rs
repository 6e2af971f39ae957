//! Words that tell a peer, without this worker's help, whether an endpoint is still there.
//!
//! An RC queue pair ends with its endpoint, so its peer's next packet fails. A DC target serves all
//! endpoints, and acknowledges packets for one that has ended. So each endpoint whose lane 0 is DC
//! keeps its id in a word that peers can read, and a flush or a keepalive reads it.
//!
//! An endpoint clears its word *before* it takes its last packets. So if a read that follows some
//! messages finds the id, those messages are delivered.

use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use foldhash::HashMap;
use uct::{Access, Domain, Remote, SetupError, Window};

use crate::id::EndpointId;

const WORDS_PER_PAGE: usize = 512;

/// Pages of words, by device and by the index of their first endpoint.
#[derive(Default)]
pub(crate) struct LivenessWords(HashMap<(u8, usize), Window>);

impl LivenessWords {
    /// Sets the endpoint's word, and returns where a peer reads it through `device`.
    pub(crate) fn set(
        &mut self,
        device: u8,
        domain: &Domain,
        id: EndpointId,
    ) -> Result<Remote, SetupError> {
        let page = match self.0.entry((device, id.index() / WORDS_PER_PAGE)) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert(domain.window_with(8 * WORDS_PER_PAGE, Access::REMOTE_READ)?)
            }
        };
        let word = id.index() % WORDS_PER_PAGE;
        page.words()[word].store(id.bits(), SeqCst);
        Ok(page.remote().offset(8 * word))
    }

    pub(crate) fn clear(&self, device: u8, id: EndpointId) {
        if let Some(page) = self.0.get(&(device, id.index() / WORDS_PER_PAGE)) {
            page.words()[id.index() % WORDS_PER_PAGE].store(0, SeqCst);
            // The store must come before the reads of the completion queue that follow it.
            fence(SeqCst);
        }
    }
}
