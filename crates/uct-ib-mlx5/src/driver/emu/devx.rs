//! Firmware commands, passed to the software ConnectX.

use super::{Emulator, refusal};
use crate::driver::{Firmware, Object, Result};

impl Firmware for Emulator {
    fn domain_number(&self) -> Result<u32> {
        Ok(self.context.pd_number())
    }

    fn create_object(&self, input: &[u8], output: &mut [u8]) -> Result<Object> {
        let object = self.context.create_object(input, output);
        Ok(Box::new(object.map_err(refusal("a firmware command"))?))
    }
}
