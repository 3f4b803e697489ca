import Forkback.Model.Files

/-! Events, commits, and the state that they fold to. -/

namespace Forkback

inductive Event where
  | started (workspace : Layer)
  | userSaid (text : String)
  | modelSaid (text : String)
  | executed (changes : Layer)
  | merged (changes : Layer)

def Event.changes : Event → Layer
  | .started changes | .executed changes | .merged changes => changes
  | .userSaid _ | .modelSaid _ => []

inductive Message where
  | user (text : String)
  | model (text : String)
  | newsOfCommand
  | newsOfMerge

/-- What an event adds to a conversation. The model hears of changes only once one has begun. -/
def Event.messages (earlier : List Message) : Event → List Message
  | .started _ => []
  | .userSaid text => [.user text]
  | .modelSaid text => [.model text]
  | .executed _ => if earlier.isEmpty then [] else [.newsOfCommand]
  | .merged _ => if earlier.isEmpty then [] else [.newsOfMerge]

structure State where
  messages : List Message := []
  files : Files := fun _ => none

def State.fold (state : State) (event : Event) : State where
  messages := state.messages ++ event.messages state.messages
  files := overlay event.changes state.files

structure Commit where
  event : Event
  parents : List Nat
  snapshot : Stack

/-- The commits of a store. Their ids count up, where the real ones are hashes. -/
abbrev History := Nat → Option Commit

namespace History

def parents (history : History) (id : Nat) : List Nat :=
  ((history id).map (·.parents)).getD []

def snapshot (history : History) (id : Nat) : Stack :=
  ((history id).map (·.snapshot)).getD []

/-- The events that lead to a commit along first parents, oldest first. -/
def trace (history : History) (id : Nat) : List Event :=
  match history id with
  | none => []
  | some commit =>
    match commit.parents with
    | [] => [commit.event]
    | parent :: _ => (if parent < id then trace history parent else []) ++ [commit.event]

/-- The state at a commit, from its events alone. It reads no snapshot. -/
def replay (history : History) (id : Nat) : State :=
  (history.trace id).foldl State.fold {}

/-- Adds the ancestors of `found`, in one pass from below the given id down to the oldest. -/
def walk (history : History) : Nat → List Nat → List Nat
  | 0, found => found
  | id + 1, found => walk history id (if id ∈ found then history.parents id ++ found else found)

/-- What `walk` is meant to find. -/
inductive Reaches (history : History) (roots : List Nat) : Nat → Prop where
  | root {id} : id ∈ roots → Reaches history roots id
  | parent {id parent} :
    Reaches history roots id → parent ∈ history.parents id → Reaches history roots parent

end History
end Forkback
