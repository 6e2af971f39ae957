//! What a port's settings ask of the fabric and of the firmware.

use mlx5_abi::cmd::port::{vport_in, vport_out};
use mlx5_abi::cmd::{header, opcode};
use uct_api::SetupError;

use super::adapter::Subject;
use super::{Device, Port};
use crate::addr::{LinkLayer, PortConfig, PortInfo};
use crate::driver::devx::Options;

impl Device {
    /// Whether any of these settings, which need DEVX queues, is on. Each is its name, whether it
    /// is on, whether the adapter has its feature, and that feature's name.
    pub(crate) fn needs_devx(
        &self,
        settings: &[(&'static str, bool, bool, &str)],
    ) -> Result<bool, SetupError> {
        let (offloads, name) = (self.offloads(), self.name());
        let mut on = settings.iter().filter(|setting| setting.1).peekable();
        let any = on.peek().is_some();
        let Some(&(setting, _, _, feature)) =
            on.find(|setting| !(setting.2 && offloads.devx_queues))
        else {
            return Ok(any);
        };
        let remedy = match offloads.devx_queues {
            true => format!("its default, since {name} has no {feature}"),
            false => format!("its default, since it needs DEVX, which {name} does not offer"),
        };
        Err(SetupError::invalid_setting(setting, "set", remedy))
    }

    /// `config`, with what it leaves to the fabric decided.
    pub(super) fn settle(
        &self,
        port: &PortInfo,
        config: &PortConfig,
    ) -> Result<PortConfig, SetupError> {
        let (mut config, offloads) = (config.clone(), self.offloads());
        match (port.link, config.adaptive_routing) {
            (LinkLayer::Roce, _) if offloads.bonded_ports > 1 => {
                config.paths = config.paths.or(Some(offloads.bonded_ports));
            }
            (LinkLayer::InfiniBand, Some(wanted)) => {
                config.service_level =
                    service_level(config.service_level, wanted, self.adaptive_levels()?)?;
            }
            _ => {}
        }
        Ok(config)
    }

    /// A bit for each service level on which the switches route adaptively.
    fn adaptive_levels(&self) -> Result<u16, SetupError> {
        if !self.offloads().tells_adaptive_levels {
            return Ok(0);
        }
        let (mut input, mut output) = ([0; vport_in::SIZE], [0; vport_out::SIZE]);
        header::OPCODE.set(&mut input, opcode::QUERY_HCA_VPORT_CONTEXT);
        vport_in::PORT_NUM.set(&mut input, self.port);
        self.adapter.call(Subject::Context, |driver| {
            driver.command(&input, &mut output)
        })?;
        Ok(vport_out::OOO_SL_MASK.get(&output) as u16)
    }
}

/// `asked` if it routes as `wanted`. In place of 0 any level will do.
fn service_level(asked: u8, wanted: bool, adaptive: u16) -> Result<u8, SetupError> {
    let fitting: Vec<u8> = (0..16)
        .filter(|level| (adaptive >> level & 1 != 0) == wanted)
        .collect();
    let found = fitting.iter().find(|&&level| asked == 0 || level == asked);
    found.copied().ok_or_else(|| match fitting.is_empty() {
        true => SetupError::invalid_setting(
            "adaptive_routing",
            wanted,
            "its default, or have the subnet manager change a service level: none routes that way",
        ),
        false => SetupError::invalid_setting(
            "service_level",
            asked,
            format!("one of {fitting:?}, where adaptive_routing is {wanted}"),
        ),
    })
}

impl Port {
    /// The options of DEVX queues on this port, and whether they hold any that verbs cannot give.
    pub(super) fn devx_options(&self) -> Result<(Options, bool), SetupError> {
        let (device, config, offloads) = (self.device(), self.config(), self.limits().offloads);
        // An adapter that cannot reorder need not be told not to.
        let out_of_order = config
            .adaptive_routing
            .filter(|&on| on || offloads.out_of_order);
        let out_of_order_sends = config.out_of_order_sends;
        if out_of_order_sends && config.adaptive_routing == Some(false) {
            let remedy = "true or its default, where out_of_order_sends is set";
            return Err(SetupError::invalid_setting(
                "adaptive_routing",
                false,
                remedy,
            ));
        }
        let spreads =
            self.is_roce() && offloads.port_affinity && offloads.devx_queues && self.paths() > 1;
        let settings = [
            (
                "adaptive_routing",
                out_of_order.is_some(),
                offloads.forced_ordering,
                "choice of ordering",
            ),
            (
                "out_of_order_sends",
                out_of_order_sends,
                offloads.out_of_order_sends && offloads.forced_ordering,
                "out-of-order placement of sends",
            ),
            (
                "ece",
                config.ece.is_some(),
                offloads.ece,
                "enhanced connection establishment",
            ),
            (
                "initiator_handshake",
                config.initiator_handshake,
                true,
                "DEVX queues",
            ),
            (
                "target_handshake",
                config.target_handshake,
                true,
                "DEVX queues",
            ),
        ];
        let needed = device.needs_devx(&settings)?;
        let options = Options {
            roce: self.is_roce(),
            masked_atomics: offloads.masked_atomics,
            out_of_order: out_of_order.or(out_of_order_sends.then_some(true)),
            out_of_order_sends,
            dma_engine: false,
            ece: config.ece.unwrap_or(0),
            bonded_ports: if spreads { offloads.bonded_ports } else { 0 },
            initiator_handshake: config.initiator_handshake,
            target_handshake: config.target_handshake,
        };
        Ok((options, spreads || needed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_level_is_chosen_or_checked_by_how_it_routes() {
        assert_eq!(service_level(0, true, 0b1100).unwrap(), 2);
        assert_eq!(service_level(0, false, 0b0011).unwrap(), 2);
        assert_eq!(service_level(3, true, 0b1100).unwrap(), 3);
        let wrong = service_level(1, true, 0b1100).unwrap_err().to_string();
        assert!(
            wrong.contains("service_level is 1") && wrong.contains("[2, 3]"),
            "{wrong}"
        );
        let none = service_level(0, true, 0).unwrap_err().to_string();
        assert!(none.contains("subnet manager"), "{none}");
    }
}
