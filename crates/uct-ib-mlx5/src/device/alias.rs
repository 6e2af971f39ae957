//! The commands that export a key to the adapter's other functions, and import one of theirs.

use mlx5_abi::cmd::alias::{MKEY, allow_in, create_in, create_out};
use mlx5_abi::cmd::{header, opcode, reply};
use uct_api::SetupError;
use uct_api::transport::ExportedKey;

use super::adapter::{Adapter, Subject};
use crate::driver::{Object, Refusal};

/// UCX's, so that each library can import the other's keys.
const PASSWORD: &[u8] = b"uct_ib_mkey_token";

pub(super) fn export(adapter: &Adapter, key: u32) -> Result<(), SetupError> {
    let mut input = [0; allow_in::SIZE];
    header::OPCODE.set(&mut input, opcode::ALLOW_OTHER_VHCA_ACCESS);
    allow_in::OBJECT_TYPE.set(&mut input, MKEY);
    allow_in::OBJECT_ID.set(&mut input, key >> 8);
    allow_in::ACCESS_KEY.of_mut(&mut input)[..PASSWORD.len()].copy_from_slice(PASSWORD);
    adapter.call(Subject::Key, |driver| {
        driver.command(&input, &mut [0; reply::SIZE])
    })
}

/// Returns the alias and its key.
pub(super) fn import(
    adapter: &Adapter,
    exported: ExportedKey,
) -> Result<(Object, u32), SetupError> {
    let (mut input, mut output) = ([0; create_in::SIZE], [0; create_out::SIZE]);
    header::OPCODE.set(&mut input, opcode::CREATE_GENERAL_OBJECT);
    create_in::OBJ_TYPE.set(&mut input, MKEY);
    create_in::ALIAS_OBJECT.set(&mut input, true);
    create_in::VHCA_ID.set(&mut input, exported.function);
    create_in::OBJECT_ID.set(&mut input, exported.key >> 8);
    create_in::ACCESS_KEY.of_mut(&mut input)[..PASSWORD.len()].copy_from_slice(PASSWORD);
    adapter.call(Subject::Key, |driver| {
        create_in::PD.set(&mut input, driver.domain_number()?);
        let alias = driver.create_object(&input, &mut output)?;
        if create_out::STATUS.is_set(&output) {
            let error = std::io::Error::other("it is not exported, or no longer");
            return Err(Refusal::new("importing a key", error));
        }
        Ok((alias, (reply::OBJECT.get(&output) as u32) << 8))
    })
}
