//! Naming the fields of a command, so that two programs' can be compared.

use super::{Field, Part, cq, dct, header, opcode, qp, rmp, xrq};

/// The fields of a structure, and the parts that lead to it from the start of the mailbox.
type Table = (&'static [Field], &'static [Part]);

const QPC: Part = qp::modify_in::QPC;
const TRANSITION: &[Table] = &[
    (qp::modify_in::FIELDS, &[]),
    (qp::qpc::FIELDS, &[QPC]),
    (qp::ads::FIELDS, &[QPC, qp::qpc::PRIMARY_ADDRESS_PATH]),
];

#[rustfmt::skip]
const COMMANDS: &[(u16, &str, &[Table])] = &[
    (opcode::CREATE_CQ, "CREATE_CQ", &[
        (cq::create_in::FIELDS, &[]),
        (cq::cqc::FIELDS, &[cq::create_in::CQC]),
    ]),
    (opcode::CREATE_RMP, "CREATE_RMP", &[
        (rmp::rmpc::FIELDS, &[rmp::create_in::RMPC]),
        (rmp::wq::FIELDS, &[rmp::create_in::RMPC, rmp::rmpc::WQ]),
    ]),
    (opcode::CREATE_XRQ, "CREATE_XRQ", &[
        (xrq::xrqc::FIELDS, &[xrq::create_in::XRQC]),
        (rmp::wq::FIELDS, &[xrq::create_in::XRQC, xrq::xrqc::WQ]),
    ]),
    (opcode::SET_XRQ_DC_PARAMS_ENTRY, "SET_XRQ_DC_PARAMS_ENTRY", &[(xrq::dc_params_in::FIELDS, &[])]),
    (opcode::CREATE_DCT, "CREATE_DCT", &[(dct::dctc::FIELDS, &[dct::create_in::DCTC])]),
    (opcode::CREATE_QP, "CREATE_QP", &[
        (qp::create_in::FIELDS, &[]),
        (qp::qpc::FIELDS, &[qp::create_in::QPC]),
    ]),
    (opcode::RST2INIT_QP, "RST2INIT_QP", TRANSITION),
    (opcode::INIT2INIT_QP, "INIT2INIT_QP", &[(qp::modify_ext_in::FIELDS, &[])]),
    (opcode::INIT2RTR_QP, "INIT2RTR_QP", TRANSITION),
    (opcode::RTR2RTS_QP, "RTR2RTS_QP", TRANSITION),
];

/// The name of a command that makes or connects a queue. `each` gets every field that is not zero,
/// which is then cleared, so that `command` is left with the bits that have no name here.
pub fn take_fields(command: &mut [u8], mut each: impl FnMut(Field, u64)) -> Option<&'static str> {
    let code = header::OPCODE.get(command) as u16;
    let &(_, name, tables) = COMMANDS.iter().find(|known| known.0 == code)?;
    command.get_mut(..header::SIZE)?.fill(0);
    for (fields, parts) in tables {
        for &field in *fields {
            let field = parts.iter().fold(field, |field, &part| field.within(part));
            if field.is_set(command) {
                each(field, field.get(command));
                field.set(command, 0u8);
            }
        }
    }
    Some(name)
}
