//! The settings of a fabric.

use std::sync::Arc;
use std::time::Duration;

use super::network::Network;
use super::{Fabric, Runner};
use crate::error::require;
use crate::{BlueFlame, Faults, LinkLayer, NicConfig, Port, Result};

/// InfiniBand's unicast LIDs end here.
const FIRST_MULTICAST_LID: usize = 0xc000;

type Adjustment = Box<dyn FnMut(usize, &mut NicConfig)>;

/// The settings of a [`Fabric`]; see [`Fabric::builder`].
#[must_use]
pub struct FabricBuilder {
    nics: usize,
    link: LinkLayer,
    lmc: u8,
    faults: Faults,
    seed: u64,
    threaded: bool,
    adjustments: Vec<Adjustment>,
}

impl FabricBuilder {
    pub(super) fn new(nics: usize) -> Self {
        Self {
            nics,
            link: LinkLayer::default(),
            lmc: 0,
            faults: Faults::default(),
            seed: 0,
            threaded: false,
            adjustments: Vec::new(),
        }
    }

    /// InfiniBand or RoCE.
    pub fn link(self, link: LinkLayer) -> Self {
        Self { link, ..self }
    }

    /// Gives each InfiniBand port `2^lmc` LIDs, up to 2^7.
    pub fn lmc(self, lmc: u8) -> Self {
        Self { lmc, ..self }
    }

    /// The send doorbells of every adapter.
    pub fn blueflame(self, mode: BlueFlame) -> Self {
        self.configure(move |_, config| config.blueflame = mode)
    }

    /// The probabilities of faults.
    pub fn faults(self, faults: Faults) -> Self {
        Self { faults, ..self }
    }

    /// What decides which packets the faults strike, and every
    /// [`nonce`](crate::NicHandle::nonce).
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Has a thread step the fabric on the real clock, until the last reference to it is gone.
    /// A doorbell is a plain store, so the idle thread naps for up to a millisecond at a time.
    pub fn threaded(self) -> Self {
        Self {
            threaded: true,
            ..self
        }
    }

    /// Calls `adjust` with each adapter's index and configuration.
    pub fn configure(mut self, adjust: impl FnMut(usize, &mut NicConfig) + 'static) -> Self {
        self.adjustments.push(Box::new(adjust));
        self
    }

    /// Builds the fabric.
    pub fn build(mut self) -> Result<Fabric> {
        let Self {
            nics, link, lmc, ..
        } = self;
        require(lmc <= 7, || format!("the LMC can be at most 7, not {lmc}"))?;
        let most = (FIRST_MULTICAST_LID >> lmc) - 1;
        require((1..=most).contains(&nics), || {
            format!("a fabric with LMC {lmc} has 1 to {most} adapters, not {nics}")
        })?;
        self.faults.validate()?;
        let configs = (0..nics as u16).map(|index| {
            let mut config = NicConfig::new(link, index);
            config.port = Port::new(link, index, lmc);
            if !self.threaded {
                config.doorbell_grace = Duration::ZERO;
            }
            for adjust in &mut self.adjustments {
                adjust(index.into(), &mut config);
            }
            config
        });
        let network = Network::new(configs, self.faults, self.seed);
        Ok(Fabric::over(Arc::new(Runner::new(network, self.threaded)?)))
    }
}
