import Forkback.Model.Commands

namespace Forkback

variable {files : Files}

/-- A file can be placed if each file that it touches is replaced at all of its names. -/
theorem Coherent.place (coherent : Coherent files) {new : File}
    (whole : ∀ p old, files p = some old → p ∈ new.names → ∀ q ∈ old.names, q ∈ new.names) :
    Coherent (place new files) := by
  intro p file found
  by_cases named : p ∈ new.names
  · grind [Forkback.place]
  · have old : files p = some file := by simpa [Forkback.place, named] using found
    have ⟨own, others⟩ := coherent p file old
    refine ⟨own, fun q listed => ?_⟩
    have apart : q ∉ new.names := fun inside => named (whole q file (others q listed) inside p own)
    simp [Forkback.place, apart, others q listed]

theorem Coherent.without (coherent : Coherent files) (isGone : Path → Bool) :
    Coherent (without isGone files) := by
  intro p file found
  cases old : files p with
  | none => simp [Forkback.without, old] at found
  | some before =>
    have ⟨own, others⟩ := coherent p before old
    simp [Forkback.without, old] at found
    obtain ⟨stays, rfl⟩ := found
    refine ⟨by simp [own, stays], fun q listed => ?_⟩
    simp at listed
    simp [Forkback.without, listed.2, others q listed.1]

/-- The file at a path can be replaced by one with the same names, and with more that were free. -/
theorem Coherent.replace (coherent : Coherent files) {path : Path} {old new : File}
    (found : files path = some old) (keeps : ∀ q ∈ old.names, q ∈ new.names)
    (adds : ∀ q ∈ new.names, q ∈ old.names ∨ files q = none) :
    Coherent (Forkback.place new files) :=
  coherent.place fun p other there named q listed => by
    have := (coherent path old found).2 p
    grind

theorem Coherent.run (coherent : Coherent files) (command : Command) :
    Coherent (command.run files) := by
  cases command <;> simp only [Command.run]
  case write =>
    split
    next found => exact coherent.replace found (fun _ h => h) fun _ h => .inl h
    next absent => exact coherent.place (by grind)
  case setXattr =>
    split
    next found => exact coherent.replace found (fun _ h => h) fun _ h => .inl h
    next => exact coherent
  case remove => exact coherent.without _
  case link =>
    split
    next found =>
      refine (coherent.without _).replace found (by simp +contextual) fun q listed => ?_
      simp at listed
      rcases listed with rfl | old
      · simp [Forkback.without]
      · exact .inl old
    next => exact coherent

end Forkback
