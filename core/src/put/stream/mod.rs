//! The put protocol on byte streams, where only the receiver can write into its buffers.
//!
//! A connection has one *control socket*, which carries [`Frame`]s and control messages both ways, and may have *data
//! sockets*, which carry nothing but pieces of payload, [compressed](Pace) where that pays. A message is cut into [`StreamBlock`]s. A frame announces each block, and
//! its bytes follow on the control socket or are divided among the data sockets. No address crosses the wire: the
//! [`Receiver`] pairs a message with the oldest posted buffer that has its tag, and reads the bytes there.
//!
//! Ready records only give leave to send, and a message of one block needs none: it leaves *early*. If it arrives before
//! its buffer is posted, the receiver holds it. A short one lies in the holding ring, whose room the [`Sender`] has as
//! credit, and a longer one stays in its data sockets.
//!
//! **A send that is done needs nothing more from its process.** The kernel goes on sending after a close or an exit,
//! unless bytes come the other way: those reset the socket, and discard what has not been acknowledged. So the receiver
//! speaks only when it has been [asked](Frame::Ask), and what the sender writes behind a question is done only once it
//! has been acknowledged, or the receiver has fallen silent again. A steady flow of messages asks seldom, and its sends
//! are done as soon as they are written. Data sockets carry nothing the other way, and only the newest send on them waits
//! for their acknowledgement.
//!
//! Neither end makes a system call or touches payload. Each is handed a [`Machine`] for that.

mod acknowledge;
mod block;
mod budget;
mod control_socket;
mod data_sockets;
mod dialler;
mod frame;
mod leave;
mod machine;
mod offers;
mod pace;
mod pairing;
mod piece;
mod questions;
mod receiver;
mod ring;
mod sender;

pub use block::{BLOCKS, MAX_DATA_SOCKETS, SHORT, SocketSet, StreamBlock};
pub use budget::data_sockets_allowed;
pub use control_socket::READ_AHEAD;
pub use frame::{Frame, Header, Matching, Question};
pub use machine::{Buffer, ControlIo, DataIo, End, Machine, Opening, Reading, Socket};
pub use pace::{Flow, Gauge, Pace, Sight};
pub use piece::{MOVER_BYTES, PieceMover, PieceSocket, Step};
pub use receiver::{Receiver, ReceiverRings};
pub use sender::Sender;
