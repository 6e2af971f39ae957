//! Memory windows. The kernel only creates and destroys them: binding is a WQE.

use mlx5_emu::{Nic, UmrKeyAttr};

use super::command::Command;
use crate::context::Context;
use crate::errno::{Result, require};

const TYPE_1: u8 = 1;
const TYPE_2: u8 = 2;

pub fn alloc(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let [pd_handle, type_and_padding]: [u32; 2] = command.request()?;
    let (pd, kind) = (*context.pds.get(pd_handle)?, type_and_padding as u8);
    require(matches!(kind, TYPE_1 | TYPE_2))?;
    let key = nic.create_umr_key(&UmrKeyAttr::window(pd, kind == TYPE_2))?;
    command.respond(&[context.windows.insert(key), key])
}

pub fn dealloc(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let handle = command.request()?;
    nic.destroy_key(*context.windows.get(handle)?)?;
    context.windows.remove(handle).map(drop)
}
