import Forkback.Model.History

namespace Forkback.History

variable {history old new : History} {id parent bound : Nat} {commit : Commit} {found : List Nat}

/-- The parents of a commit are in the store, and older. -/
def Closed (history : History) : Prop :=
  ∀ id parent, parent ∈ history.parents id → parent < id ∧ (history parent).isSome

def Within (old new : History) : Prop :=
  ∀ id commit, old id = some commit → new id = some commit

theorem parents_eq (stored : history id = some commit) : history.parents id = commit.parents := by
  simp [parents, stored]

theorem trace_within (closed : old.Closed) (within : old.Within new) (stored : (old id).isSome) :
    new.trace id = old.trace id := by
  induction id using Nat.strongRecOn with
  | _ id ih =>
    obtain ⟨commit, stored⟩ := Option.isSome_iff_exists.mp stored
    rw [trace, trace.eq_1 old, stored, within _ _ stored]
    cases parents : commit.parents with
    | nil => simp [parents]
    | cons parent _ =>
      have ⟨older, there⟩ := closed id parent (by simp [parents_eq stored, parents])
      simp [parents, ih parent older there]

theorem replay_within (closed : old.Closed) (within : old.Within new) (stored : (old id).isSome) :
    new.replay id = old.replay id := by
  rw [replay, trace_within closed within stored, replay]

theorem replay_child {event merged snapshot} (older : parent < id)
    (stored : history id = some ⟨event, parent :: merged, snapshot⟩) :
    history.replay id = (history.replay parent).fold event := by
  rw [replay, trace]
  simp [stored, older, replay]

theorem mem_walk (member : id ∈ found) : id ∈ history.walk bound found := by
  induction bound generalizing found <;> grind [walk]

theorem mem_of_mem_walk (closed : history.Closed) (member : id ∈ history.walk bound found)
    (passed : bound ≤ id) : id ∈ found := by
  induction bound generalizing found with
  | zero => exact member
  | succ bound ih =>
    have := ih member (by omega)
    have := closed bound id
    grind

theorem parent_mem_walk (closed : history.Closed) (member : id ∈ history.walk bound found)
    (below : id < bound) (isParent : parent ∈ history.parents id) :
    parent ∈ history.walk bound found := by
  induction bound generalizing found with
  | zero => omega
  | succ bound ih =>
    by_cases last : id = bound
    · have := mem_of_mem_walk (bound := bound) closed member (by omega)
      have := closed bound id
      exact mem_walk (bound := bound) (by grind)
    · exact ih member (by omega)

theorem reaches_of_mem_walk {roots} (sound : ∀ id ∈ found, history.Reaches roots id)
    (member : id ∈ history.walk bound found) : history.Reaches roots id := by
  induction bound generalizing found with
  | zero => exact sound _ member
  | succ bound ih =>
    refine ih (fun each _ => ?_) member
    have := @Reaches.parent history roots bound each
    grind

theorem mem_walk_iff {roots} (closed : history.Closed)
    (bounded : ∀ id, (history id).isSome → id < bound) :
    id ∈ history.walk bound roots ↔ history.Reaches roots id := by
  refine ⟨reaches_of_mem_walk fun _ => .root, fun reaches => ?_⟩
  induction reaches with
  | root member => exact mem_walk member
  | @parent id _ _ isParent ih =>
    refine parent_mem_walk closed ih (bounded _ ?_) isParent
    cases stored : history id <;> simp_all [parents]

end Forkback.History
