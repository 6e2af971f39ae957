//! Firmware commands, passed through libmlx5.

use std::io;

use mlx5_abi::cmd::{Status, header, reply};
use mlx5dv_sys::*;

use super::Verbs;
use super::handle::Zeroed;
use crate::driver::{Firmware, Object, Refusal, Result};

/// Adds the firmware's verdict, which the error number hides.
fn with_verdict(mut refusal: Refusal, input: &[u8], output: &[u8]) -> Refusal {
    let status = Status(reply::STATUS.get(output) as u8);
    let kind = match status {
        Status::OK => return refusal,
        Status::NO_RESOURCES | Status::EXCEEDS_LIMIT => io::ErrorKind::OutOfMemory,
        _ => io::ErrorKind::InvalidInput,
    };
    let (opcode, syndrome) = (header::OPCODE.get(input), reply::SYNDROME.get(output));
    let verdict =
        format!("the firmware answered command {opcode:#x} with {status}, syndrome {syndrome:#x}");
    refusal.error = io::Error::new(kind, verdict);
    refusal
}

impl Firmware for Verbs {
    fn domain_number(&self) -> Result<u32> {
        let mut out = mlx5dv_pd::zeroed();
        self.init_obj(MLX5DV_OBJ_PD, |obj| {
            (obj.pd.in_, obj.pd.out) = (self.pd.as_ptr(), &mut out)
        })?;
        Ok(out.pdn)
    }

    fn create_object(&self, input: &[u8], output: &mut [u8]) -> Result<Object> {
        let lib = self.context.lib;
        // SAFETY: the context is open, each mailbox comes with its length, and the calls are a pair.
        let object = unsafe {
            let (reply, room) = (output.as_mut_ptr().cast(), output.len());
            let create = || {
                (lib.mlx5dv_devx_obj_create)(
                    self.context.as_ptr(),
                    input.as_ptr().cast(),
                    input.len(),
                    reply,
                    room,
                )
            };
            self.own(
                "mlx5dv_devx_obj_create",
                0,
                create,
                lib.mlx5dv_devx_obj_destroy,
            )
        };
        Ok(Box::new(
            object.map_err(|refusal| with_verdict(refusal, input, output))?,
        ))
    }
}
