//! The put protocol on byte streams, where only the receiver can write into its buffers.
//!
//! A connection has one *control socket*, which carries [`Frame`]s both ways, and may have *data sockets*, which carry
//! nothing but payload. A message is cut into [`StreamBlock`]s. A frame announces each block, and its bytes follow on
//! the control socket or are divided among the data sockets. No address crosses the wire: the [`Receiver`] pairs a
//! message with the oldest posted buffer that has its tag, and reads the bytes there.
//!
//! Ready records only give leave to send, and a message of one block needs none: it leaves *early*. If it arrives before
//! its buffer is posted, the receiver holds it. A short one lies in the holding ring, whose room the [`Sender`] has as
//! credit, and a longer one stays in its data sockets. The receiver reports its buffers only while the sender needs
//! them, so a steady flow of messages has next to no answers.
//!
//! Neither side does any input or output.

mod acknowledge;
mod block;
mod budget;
mod frame;
mod receiver;
mod ring;
mod sender;

pub use acknowledge::Unacknowledged;
pub use block::{MAX_DATA_SOCKETS, SHORT, SocketChooser, SocketSet, StreamBlock, longest_block};
pub use budget::data_sockets_allowed;
pub use frame::{Frame, Header, Matching};
pub use receiver::{Arrival, BlockSource, Landing, Receiver};
pub use ring::{Ring, Room};
pub use sender::{Admission, Sender};
